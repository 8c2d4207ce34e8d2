"""From a public function's arguments to the primitive's operands and request."""
