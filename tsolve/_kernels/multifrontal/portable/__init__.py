"""The walks through a tree of fronts in torch operations, for any device.

All fronts of a level are independent. Those of like shape are padded to one, so that each step is a batched product.
"""
