"""What `training` makes and `classifier` serves: a router's inputs, its heads and its folder."""
