"""The Export tab: the form for a new export, and the list of all exports."""
