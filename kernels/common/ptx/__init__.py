"""All inline PTX, behind named functions. One module a topic, so that an edit rebuilds only its users."""
