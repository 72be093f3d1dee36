LOOPS = {}


def loop(function):
    LOOPS[function.__name__] = function
    return function
