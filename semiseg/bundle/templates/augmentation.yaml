{# The steps that a bundle's `augmentation` can name. #}
{% macro crop() %}
- {_target_: semiseg.RandPatchd, keys: [image, label], patch_size: $@plan.patch_size}
{%- endmacro %}

{% macro resize() %}
- {_target_: semiseg.ResizeToPatchd, keys: [image, label], patch_size: $@plan.patch_size}
{%- endmacro %}

{% macro rotate_90() %}
- {_target_: semiseg.RandTurnedd, keys: [image, label]}
{%- endmacro %}

{% macro rotate_any() %}
- {_target_: semiseg.RandTurnedd, keys: [image, label], prob: 0.5, rotation: 20}
{%- endmacro %}

{% macro fast(has_strength=false) %}
- _target_: semiseg.RandWarpedPatchd
  keys: [image, label]
  patch_size: $@plan.patch_size
  rotation: $@settings.rotation
  mirror: $@settings.mirror
  plain_weak: $@settings.plain_weak_view
{% if has_strength %}
  strength: "@warp_strength"
{% endif %}
- {_target_: semiseg.RandAppearanced, keys: image, strength: $@settings.appearance_change}
{%- endmacro %}
