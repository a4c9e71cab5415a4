_Alignas(64) const unsigned char kgen_{{ library }}_{{ image }}[] = {
{% for line in lines %}
{{ line }},
{% endfor %}
};
