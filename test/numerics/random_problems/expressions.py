"""Random masks and scores that f32 and fp64 must agree on.

A condition tests only what is exact, and no bound overflows. A real function is smooth or has a kink, has a slope of
about 1 at most, and gets no argument outside its domain.
"""

VARIABLES = ["q_idx", "kv_idx", "kv_idx", "q_pos", "b", "h", "q_len", "kv_len"]
COMPARISONS = ["<", "<=", ">", ">=", "==", "!="]

# Each letter in braces becomes an expression: I an integer, U one that is the same for all pairs of a head, N a small
# number, Q a query's index, C a comparison, B a condition and R a bounded real.
INTEGERS = [
    *(f"({{I}} {operator} {{I}})" for operator in "+-+-&|^/%"),
    *(f"({{I}} {operator} {{N}})" for operator in "*/%/%"),
    *["({I} >> {I})", "({I} << ({I} & 3))", "(-{I})", "(~{I})", "abs({I})", "min({I}, {I})", "max({I}, {I})"],
    *["clamp({I}, {U}, {I})", "({B} ? {I} : {I})", "int({B})", "int(floor({I} / 4.0))", "int(round({I} * 0.5))"],
    *["int(ceil(float({I}) / 8))", "((({I} * 1103515245 + {I}) >> 9) & 63)"],
]
SPANS = [
    *["kv_idx <= {Q} + {U}", "kv_idx < {Q} + {U}", "{Q} >= kv_idx", "kv_idx >= {Q} - {U}", "{Q} - kv_idx < {U}"],
    *["abs({Q} - kv_idx) <= {U}", "kv_idx < {U}", "kv_idx > {U} - {N}", "!(kv_idx - {U} > {Q})", "kv_idx == {Q}"],
    *["kv_idx + {U} > {Q}", "{Q} < {U}", "kv_len - kv_idx <= {U}", "kv_idx / {N} <= {Q} / {N}", "2 * kv_idx <= {Q}"],
]
CONDITIONS = [
    "({I} {C} {I})",
    "({I} % {N} != 0)",
    "({B} && {B})",
    "({B} || {B})",
    "({B} || {B})",
    "!{B}",
    "({B} ^ {B})",
]
CONDITIONS += ["({B} ? {B} : {B})", "(({B} | {B}) & ~{B})"]
REALS = ["(({R} + {R}) / 2)", "({R} * tanh({R}))", "({B} ? {R} : {R})", "min({R}, {R})", "max({R}, {R})", "(-{R})"]
REALS += ["({I} % 5 * 0.3)", "sin({I} % 64)", "log(1 + abs({I} % 9))"]
# Of X, which may be large.
FUNCTIONS = [
    *["(6 * tanh(X / 6))", "(4 * sigmoid(X))", "(3 * erf(X / 4))", "sin(X)", "cos(X / 2)", "abs(X)", "(-X)"],
    *["clamp(X, -3, 4)", "max(X, -1.5)", "min(X, 2.5)", "log(1 + exp(min(X, 20)))", "log2(2 + abs(X))"],
    *["exp2(-abs(X))", "sqrt(1 + pow(X, 2))", "rsqrt(1 + abs(X))", "pow(1 + abs(X), 0.8)", "(5 * X / (5 + abs(X)))"],
]


class Expressions:
    """Declares the tensors and scalars that its expressions name, under names that start with `prefix`."""

    def __init__(self, problem, prefix):
        self.problem, self.draft, self.prefix, self.names = problem, problem.draft, prefix, 0

    def mask(self):
        draft = self.draft
        parts = [self.span() if draft.chance(0.6) else self.condition(draft.between(1, 3)) for _ in range(3)]
        forms = ["{}", "{}", "{} && {}", "{} || {}", "({} || {}) && {}", "{} && {} || {}", "!({} && {}) && {}"]
        return self.keep_named(draft.pick(*forms).format(*parts))

    def score(self):
        draft, text = self.draft, "score"
        for _ in range(draft.between(1, 3)):
            forms = [draft.pick(*FUNCTIONS)] * 4 + ["(X + {R})", "(X - {R})", "(X * sigmoid({R}))", "({B} ? X : {R})"]
            text = self.fill(draft.pick(*forms), 2).replace("X", text)
        return self.keep_named(f"{self.condition(1)} ? {text} : -inf" if draft.chance(0.1) else text)

    def keep_named(self, text):
        """A tensor that no expression names would be refused."""
        for name in (f"{self.prefix}{index}_" for index in range(self.names)):
            if name not in text:
                self.draft.tensors.pop(name, None)
        return text

    def fill(self, form, depth):
        draft = self.draft
        makers = {
            "I": lambda: self.integer(depth - 1),
            "B": lambda: self.condition(depth - 1),
            "R": lambda: self.real(depth - 1),
            "U": self.uniform,
            "N": lambda: str(draft.pick(2, 3, 5, 7, 16, 32, 50)),
            "Q": lambda: draft.pick("q_pos", "q_pos", "q_idx"),
            "C": lambda: draft.pick(*COMPARISONS),
        }
        first, *rest = form.split("{")
        return first + "".join(makers[part[0]]() + part[2:] for part in rest)

    # ---- The caller's own names ----

    def wants_a_name(self, share):
        return self.names < 3 and self.draft.chance(share)

    def name(self):
        self.names += 1
        return f"{self.prefix}{self.names - 1}_"

    def scalar(self, dtype, value):
        name = self.name()
        self.draft.options["scalar"].append(f"{name}:{dtype}={value}")
        return name

    def element(self, dtype, make, indices=None):
        """Some axes are too short, so that their indices are clamped."""
        draft, problem, name = self.draft, self.problem, self.name()
        queries, keys = problem.reach
        sizes = {"b": problem.batch, "h": problem.heads, "q_idx": queries, "q_pos": keys, "kv_idx": keys}
        usual = [["kv_idx"], ["b", "kv_idx"], ["b", "q_pos"], ["q_idx", "kv_idx"], ["h", "q_pos - kv_idx + 20"], []]
        indices = indices or draft.pick(*usual, [self.integer(1)], ["kv_idx", "h", self.integer(0)])
        shape = [max(draft.sizes.pick(*[sizes.get(index, 40)] * 4, draft.sizes.between(1, 50)), 1) for index in indices]
        draft.add(name, make(shape), dtype)
        return f"{name}[{', '.join(indices)}]" if indices else name

    def integer_element(self, most, indices=None):
        draft = self.draft
        return self.element(draft.pick("i32", "i64"), lambda shape: draft.data.integers(-2, most, shape), indices)

    # ---- Expressions of each type ----

    def uniform(self):
        draft = self.draft
        if self.wants_a_name(0.15):
            return self.scalar("i32", draft.sizes.length(200) - 3)
        if self.wants_a_name(0.15):
            return self.integer_element(150, draft.pick(["b"], ["h"], ["b", "h"]))
        return draft.pick(*[str(draft.length(200))] * 4, "(9 * h)", "(40 * b + 5)", "(kv_len / 2)", "(q_len % 50)")

    def integer(self, depth):
        if self.wants_a_name(0.1):
            return self.integer_element(self.draft.pick(3, 200))
        if depth > 0:
            return self.fill(self.draft.pick(*INTEGERS), depth)
        return self.draft.pick(*VARIABLES) if self.draft.chance(0.8) else self.uniform()

    def span(self):
        return f"({self.fill(self.draft.pick(*SPANS), 0)})"

    def condition(self, depth):
        draft = self.draft
        if self.wants_a_name(0.1):
            return self.element("bool", lambda shape: draft.data.random(shape) < 0.75)
        if self.wants_a_name(0.05):
            return f"({self.real_element()} > -0.5)"
        return self.fill(draft.pick(*CONDITIONS), depth) if depth > 0 else self.span()

    def real_element(self):
        return self.element(self.draft.pick("bf16", "fp16", "f32"), self.draft.data.standard_normal)

    def real(self, depth):
        draft = self.draft
        if self.wants_a_name(0.3):
            return self.real_element()
        if self.wants_a_name(0.1):
            return self.scalar("f32", draft.sizes.between(-16, 16) / 8)
        if depth > 0 and draft.chance(0.3):
            return draft.pick(*FUNCTIONS).replace("X", self.real(depth - 1))
        return self.fill(draft.pick(*REALS), depth) if depth > 0 else draft.pick("0.75", "(pi / 2)", "(kv_idx % 3)")
