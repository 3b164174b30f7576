"""The SDK. `link` owns the socket, `connection` routes its messages, and the rest use that."""
