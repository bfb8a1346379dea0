from pathlib import Path

from ehrbert.cli.options import Out


def demo(out: Out = Path("ehrbert-demo")) -> None:
    """Simulate an export, train on it, score and forecast. The data is synthetic.

    Example: ehrbert demo --out demo
    """
    from ehrbert.commands.demo import demo

    demo(out)
