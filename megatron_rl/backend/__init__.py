"""Everything that touches Megatron-core."""

from megatron_rl.backend.workarounds import import_megatron

import_megatron()
