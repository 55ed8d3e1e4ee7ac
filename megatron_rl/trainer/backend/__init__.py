"""Everything that touches Megatron-core."""

from megatron_rl.trainer.backend.workarounds import import_megatron

import_megatron()
