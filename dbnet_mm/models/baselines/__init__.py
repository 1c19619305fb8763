"""The paper's two baselines, which score a phrase by how likely they are to say it of a region."""
