"""Real processes that start at once, since they are forked from a server that has done the imports."""

import multiprocessing

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["ehrbert.commands.compare", "ehrbert.commands.demo", "torch._dynamo"])


def start(function, *arguments):
    process = SERVER.Process(target=function, args=arguments)
    process.start()
    return process


def finish(process):
    process.join(300)
    process.kill()
    return process.exitcode
