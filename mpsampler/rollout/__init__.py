"""Running trained agents: keeping their episodes, filming them and comparing them."""
