"""The networks of the comparison methods.

Each is called as `network(features, bag_mask, train, **auxiliary_inputs)`, where `features` holds
the concatenated instances of several bags and finite padding. Higher risk means an earlier event.
Flax names layers in construction order, and saved models depend on those names.
"""
