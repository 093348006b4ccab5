"""The store that all nodes and services share: its objects of pages, and its epochs. See docs/store.md."""
