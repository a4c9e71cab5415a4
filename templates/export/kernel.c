{% from "export/prototypes.j2" import run, measure %}
{% macro conjunction(conditions) %}{{ conditions | join(" &&\n         ") or "true" }}{% endmacro %}
{% set all_sizes = signature.sizes + signature.derived %}
#include "../runtime.h"

enum { {% for size in all_sizes %}SIZE_{{ size.name }}, {% endfor %}SIZES };
enum { {% for tensor in signature.tensors %}TENSOR_{{ tensor.name }}, {% endfor %}TENSORS };

static bool describe(kgen_call* call, kgen_layout* layouts) {
{% for name, value in derived %}
  call->size[SIZE_{{ name }}] = {{ value }};
{% endfor %}
{% for layout in layouts %}
  layouts[TENSOR_{{ signature.tensors[loop.index0].name }}] = (kgen_layout){ {{- layout.bits }}, {{ layout.is_output }}, {{ layout.rank }},
      {{ layout.extents }},
      {{ layout.strides }}};
{% endfor %}
  return {{ conjunction(valid) }};
}
{% for plan in plans %}
{% set id = loop.index0 %}

/* {{ plan.instance }}: {{ plan.schedule }} on {{ plan.target.name }} */
{% for image in plan.images %}
extern const unsigned char kgen_{{ library }}_{{ image }}[];
{% endfor %}

static bool fits_{{ id }}(const kgen_call* call) {
  return {{ conjunction(plan.fits) }};
}
{% if plan.aligned %}

static bool aligned_{{ id }}(const kgen_call* call) {
  return {{ conjunction(plan.aligned) }};
}
{% endif %}

static int64_t workspace_{{ id }}(const kgen_call* call) { return {{ plan.workspace }}; }

static kgen_status run_{{ id }}(const kgen_call* call) {
  int64_t blocks;
{% for launch in plan.launches %}
  if ((blocks = {{ launch.blocks }}) > 0) {
    static kgen_function function = {
        .image = kgen_{{ library }}_{{ launch.image }}, .name = "{{ launch.entry }}",
        .threads = {{ launch.threads }}, .shared_bytes = {{ launch.shared_bytes }}, .overlaps = {{ plan.target.has("dependent_launch") | lower }}};
    struct {
{% for field in launch.fields %}
      {{ "_Alignas(64) " if loop.first }}{{ field.type }} {{ field.name }};
{% endfor %}
    } params;
{% for field in launch.fields %}
{% if "map" in field %}
    KGEN_TRY(kgen_encode(&params.{{ field.name }}, &(const kgen_map_shape){
{% for member, value in field.map.items() %}
        .{{ member }} = {{ value }}{{ "}));" if loop.last else "," }}
{% endfor %}
{% else %}
    params.{{ field.name }} = {{ field.value }};
{% endif %}
{% endfor %}
    KGEN_TRY(kgen_launch(&function, call, blocks, &params));
  }
{% endfor %}
  return KGEN(OK);
}

static const kgen_plan plan_{{ id }} = {"{{ plan.architecture }}", fits_{{ id }}, {{ "aligned_%d" % id if plan.aligned else "NULL" }}, workspace_{{ id }}, run_{{ id }}};
{% endfor %}

static const kgen_variant variants[] = {
{% for variant in variants %}
    {&plan_{{ variant.plan }}, {{ variant.tier }}, (const int64_t[]){ {{- variant.sizes }}}},
{% endfor %}
};
static const kgen_kernel kgen_this = { {{- signature.sizes | length }}, TENSORS, {{ variants | length }}, describe, variants};
{% set sizes %}(int64_t[{{ all_sizes | length or 1 }}]){ {{- signature.sizes | map(attribute="name") | join(", ") or 0 }}}{% endset %}

{{ run(library, signature, plans[0].target.dialect) }} {
  kgen_layout kgen_layouts[{{ layouts | length }}];
  kgen_call kgen_arguments = {
      .size = {{ sizes }},
      .tensor = (const void*[]){ {{- signature.tensors | map(attribute="name") | join(", ") }}},
{% if signature.scalars %}
      .scalar = (const void*[]){&{{ signature.scalars | map(attribute="name") | join(", &") }}},
{% endif %}
      .workspace = workspace, .workspace_bytes = workspace_bytes, .stream = stream};
  return kgen_dispatch(&kgen_this, &kgen_arguments, kgen_layouts);
}

{{ measure(library, signature) }} {
  kgen_layout kgen_layouts[{{ layouts | length }}];
  kgen_call kgen_arguments = {.size = {{ sizes }}};
  return kgen_workspace_size(&kgen_this, &kgen_arguments, kgen_layouts, workspace_bytes);
}
