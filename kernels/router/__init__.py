"""The router: which experts a token goes to. Its product is a dense kernel of linear/."""
