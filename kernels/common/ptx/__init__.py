"""Inline PTX behind named functions, filed by instruction. PTX that only one family uses lies in its folder."""
