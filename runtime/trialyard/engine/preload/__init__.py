"""What every Ray worker of a node imports. It may import nothing of trialyard, which its Python may lack."""
