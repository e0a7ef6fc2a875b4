"""`DaskRunner`'s use of `dask.distributed`: `link` on the coordinator, `host` on Dask's workers."""
