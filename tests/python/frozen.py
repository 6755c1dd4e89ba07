"""The fork server imports this last. In a child, a collection would else copy every page of the libraries."""

import gc

gc.freeze()
