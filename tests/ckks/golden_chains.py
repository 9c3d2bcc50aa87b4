"""Many arguments of `CkksConfig`, and what the first release derived from each.

`golden_chains.txt` is this script's output under that release. Never make it again with later code.
"""

import hashlib
import random

import ringloom as rl


def calls():
    """(constructor, arguments), for toy rings and real ones, from roomy to past the security table."""
    draw = random.Random(0).random

    def pick(options):
        # Only `random()` is promised to give the same numbers on every version of Python.
        return options[int(draw() * len(options))]

    for log_n, security in ((16, 128), (15, 128), (17, 128), (4, None), (8, None), (12, None)):
        for precision in (4, 10, 16, 17, 18, 20, 21, 24, 26):
            yield rl.CkksConfig.for_bootstrapping, {"log_n": log_n, "precision_bits": precision, "security": security}
    for _ in range(100):
        log_n, security = pick(((15, 128), (16, 128), (16, 128), (17, 128), (pick(range(4, 15)), None)))
        sizes = {"precision_bits": pick(range(4, 27)), "scale_bits": pick(range(24, 64)), "max_depth": pick(range(16))}
        yield rl.CkksConfig.for_bootstrapping, {"log_n": log_n, "security": security, **sizes}
    for _ in range(500):
        security = pick((128, 128, 128, 192, 256, None, None))
        log_n, scale = pick(range(12, 18) if security else range(4, 18)), pick((*range(20, 61), *range(20, 101)))
        most = (27 << (log_n - 10)) * 128 // security // scale if security else 20
        arguments = {"log_n": log_n, "max_depth": pick(range(min(most, 45) + 1)), "scale_bits": scale}
        if draw() < 0.4:
            arguments["first_bits"] = scale + pick(range(60))
        if draw() < 0.25:
            arguments["digits"] = pick(range(1, 8))
        if draw() < 0.2:
            arguments["level_bits"] = [pick((scale, pick(range(16, 110)))) for _ in range(arguments["max_depth"])]
        yield rl.CkksConfig, {**arguments, "security": security}


def outcome(make, arguments):
    """The error's name, or a digest of all that keys and ciphertexts depend on, with the first and the last prime."""
    try:
        config = make(**arguments)
    except rl.RingloomError as error:
        return type(error).__name__
    levels = [(d, config.group(d), config.scale_at(d).hex(), tuple(config.switching(d)[:3])) for d in config.depths]
    digest = hashlib.sha256(repr([repr(config), config.special_primes, config.primes, levels]).encode()).hexdigest()
    return f"{digest[:16]} {config.primes[0]} {config.special_primes[-1]}"


if __name__ == "__main__":
    for call in calls():
        print(outcome(*call))
