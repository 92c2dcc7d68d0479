"""Relatives: pedigrees and markers, and the relationships that follow from them."""
