"""Run jobs' phases on other machines, through Dask. Nothing here is imported without `[fleet]`.

A *lease* is a Dask task that asks for a provider as a resource, so the scheduler picks the worker
and keeps other jobs off it. During the lease, the daemon sends that worker files and orders.
"""
