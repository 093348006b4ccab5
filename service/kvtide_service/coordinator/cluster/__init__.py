"""Starting the actors on Ray's nodes, and keeping them running."""
