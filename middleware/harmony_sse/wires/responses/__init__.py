"""The Responses wire: repaired in place, or bridged to the upstream's chat route."""
