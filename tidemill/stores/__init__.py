"""Where tables live."""

from tidemill import plugins
from tidemill.stores.base import Cells, Store

__all__ = ["Cells", "Store", "open_store"]


def open_store(location: str) -> Store:
    """Open a folder as an embedded store, or a URL with the store that its scheme names."""
    scheme, is_url, _ = location.partition("://")
    store: Store = plugins.load("store", scheme if is_url else "embedded")(location)
    return store
