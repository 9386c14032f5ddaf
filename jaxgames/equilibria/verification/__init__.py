"""Judge a proposed solution from gradients and losses alone, knowing nothing of how it was found."""
