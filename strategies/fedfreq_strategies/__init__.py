"""The Flower Strategy and ServerApp."""
