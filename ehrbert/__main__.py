from ehrbert.cli import run

run()
