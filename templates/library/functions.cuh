template <class T> INLINE T maximum(T x, T y) { return x > y || x != x ? x : y; }

template <class T> INLINE T minimum(T x, T y) { return x < y || x != x ? x : y; }

template <class T> INLINE T magnitude(T x) { return x <= 0 ? T(0) - x : x; }
{% for function in functions %}

template <class T> INLINE {{ "bool" if function.kind == "test" else "T" }} {{ function.c_name }}(T {{ function.params.split() | join(", T ") }}) { return {{ function.device }}; }
{% endfor %}
