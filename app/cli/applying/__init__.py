"""What `roundhouse apply` is made of: the application in a file, the plan, and carrying it out."""
