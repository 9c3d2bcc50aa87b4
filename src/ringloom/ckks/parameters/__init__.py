"""Configurations, the chains of primes behind them, and the security that they have to meet.

The primes follow from the fields of `CkksConfig` alone, on every machine. The digits and special primes are the
cheapest that the table allows. P exceeds each digit by 4 bits, which keeps a rotation's noise near that of a rescale.
Where the table has no room for those bits, P only matches the largest digit, except in parameters that bootstrap;
failing that, the first modulus is split into narrower primes. A key switch on few limbs uses only as many special
primes as it needs.

A scale of 44, 47 or 50 bits lies slightly under its power of two, so that all its primes have that width.
"""
