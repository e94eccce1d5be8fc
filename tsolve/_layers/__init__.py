"""What lies behind `tsolve.nn`: masks, the paths that a product can take, and the choice among them."""
