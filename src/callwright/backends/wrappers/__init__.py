"""Back ends that each add one behaviour to another back end."""
