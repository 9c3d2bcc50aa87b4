"""The same workloads on each library. All but `own` run in the peers' environment, on Python 3.10."""
