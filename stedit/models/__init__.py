"""Model families, and the codec, objectives and sampler that they share."""

from stedit.library_settings import configure_libraries

configure_libraries()
