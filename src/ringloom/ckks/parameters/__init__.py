"""Configurations, the chains of primes behind them, and the security that they have to meet."""
