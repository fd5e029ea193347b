"""What a node does with a request, and where its users come from."""
