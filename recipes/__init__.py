"""One runnable file for each result, `python -m recipes.NAME`, on a shared harness."""
