"""python -m benchmarks.robustness lesions|acdc|references|warnings --data DATA --work DIR"""

import fire

from benchmarks.robustness.components import measure_acdc_gain, measure_lost_lesions
from benchmarks.robustness.mask_warnings import measure_prediction_warnings, measure_reference_warnings

fire.Fire(
    {
        "lesions": measure_lost_lesions,
        "acdc": measure_acdc_gain,
        "references": measure_reference_warnings,
        "warnings": measure_prediction_warnings,
    }
)
