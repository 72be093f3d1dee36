"""When things happen: which unit is unsharded or reduced next. It knows neither modules nor meshes."""
