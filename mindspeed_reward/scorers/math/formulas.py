"""Parses tokens into a formula's tree. It uses every token or raises, so nothing is ever dropped."""

from mindspeed_reward.scorers.math.lexer import FUNCTIONS, Token
from mindspeed_reward.scorers.math.literals import read_number
from mindspeed_reward.scorers.math.values import Node, number

_END = Token("sign", "")
_GROUPS = {"(": ")", "[": "]", "{": "}", r"\{": r"\}"}
_FENCES = {"|": ("|", "abs"), "⌊": ("⌋", "floor"), "⌈": ("⌉", "ceil")}
_TRIGONOMETRIC = ("sin", "cos", "tan", "cot", "sec", "csc")
# These make a new name of the letters after them.
_ACCENTS = (r"\vec", r"\hat", r"\overline", r"\dot", r"\ddot", r"\tilde", r"\mathbb", r"\mathcal", "∠", "△")
_RANGED = (r"\sum", r"\prod", r"\int")
_OPERAND_SIGNS = frozenset([*_GROUPS, *_ACCENTS, "⌊", "⌈", "√", "π", "∞", r"\frac", r"\binom", *_RANGED])
_DEEPEST = 40


class UnreadableError(ValueError):
    """The tokens are not wholly a value of the type that was tried."""


def parse_formula(tokens: list[Token]) -> Node:
    parser = _Parser(tokens)
    formula = parser.sum()
    parser.expect("")
    return formula


def _function_name(token: Token) -> str | None:
    return token.text[1:] if token.text[:1] == "\\" and token.text[1:] in FUNCTIONS else None


class _Parser:
    """Recursive descent, with a method for each level of precedence."""

    def __init__(self, tokens: list[Token]) -> None:
        # The next token is last. Each letter of a run is a variable of its own.
        self._stack: list[Token] = []
        for token in reversed(tokens):
            is_run = token.kind == "letters"
            self._stack += [Token("letters", letter) for letter in reversed(token.text)] if is_run else [token]
        self._taken = _END
        self._depth = self._open_bars = self._open_angles = 0

    def expect(self, text: str) -> None:
        if self._take().text != text:
            raise UnreadableError

    def sum(self) -> Node:
        terms = [self._product()]
        while self._peek().text in ("+", "-"):
            terms.append(self._product())
        return terms[0] if len(terms) == 1 else Node("sum", tuple(terms))

    def _peek(self, ahead: int = 0) -> Token:
        return self._stack[-1 - ahead] if ahead < len(self._stack) else _END

    def _take(self) -> Token:
        self._taken = self._stack.pop() if self._stack else _END
        return self._taken

    def _accept(self, text: str) -> bool:
        return self._peek().text == text and bool(self._take())

    def _product(self) -> Node:
        factors = [self._signed()]
        while True:
            if self._accept("*"):
                factors.append(self._signed())
            elif self._accept("/"):
                factors.append(Node("inverse", (self._signed(),)))
            elif self._operand_follows(factors[-1]):
                factors.append(self._power())
            else:
                return factors[0] if len(factors) == 1 else Node("product", tuple(factors))

    def _operand_follows(self, factor: Node) -> bool:
        """Whether a factor follows with no sign before it. `n 2^n` is a product, but `1 2` and `(1) 2` are none."""
        token = self._peek()
        if token.kind == "number":
            is_after_bracket = self._taken.text == ")" and factor.operation != "number"
            return is_after_bracket or (self._taken.kind != "number" and self._peek(1).text == "^")
        is_opening_bar = token.text == "|" and not self._open_bars
        return token.kind == "letters" or token.text in _OPERAND_SIGNS or is_opening_bar or bool(_function_name(token))

    def _signed(self) -> Node:
        negations = 0
        for _ in range(2):  # As in `3 - -2`.
            if self._peek().text in ("+", "-"):
                negations += self._take().text == "-"
        return Node("negative", (self._power(),)) if negations == 1 else self._power()

    def _power(self) -> Node:
        self._depth += 1
        if self._depth > _DEEPEST:
            raise UnreadableError
        base = self._operand()
        if self._accept("!"):
            base = Node("double_factorial" if self._accept("!") else "factorial", (base,))
        if self._accept("^"):
            base = Node("power", (base, self._signed()))
        if self._accept("%"):
            base = Node("product", (base, Node("inverse", (number(100),))))
        if self._accept("°") and self._open_angles:
            base = Node("product", (base, Node("constant", ("π",)), Node("inverse", (number(180),))))
        self._depth -= 1
        return base

    def _operand(self) -> Node:
        token = self._take()
        if token.kind == "number":
            return self._number(token.text)
        if token.kind == "letters":
            return self._variable(token.text)
        if token.text in _GROUPS:
            return self._until(_GROUPS[token.text])
        if token.text in _FENCES:
            closing, operation = _FENCES[token.text]
            self._open_bars += 1
            inner = self._until(closing)
            self._open_bars -= 1
            return Node(operation, (inner,))
        if token.text in ("π", "∞"):
            return Node("constant", (token.text,))
        if token.text == r"\frac":
            return Node("product", (self._argument(), Node("inverse", (self._argument(),))))
        if token.text == r"\binom":
            return Node("binomial", (self._argument(), self._argument()))
        if token.text == "√":
            degree = self._until("]") if self._accept("[") else number(2)
            return Node("root", (self._argument(whole_number=True), degree))
        if token.text in _RANGED:
            return self._ranged(token.text)
        if token.text in _ACCENTS:
            return self._variable(token.text + self._name(whole_run=token.text in "∠△"))
        if name := _function_name(token):
            return self._function(name)
        raise UnreadableError

    def _until(self, closing: str) -> Node:
        inner = self.sum()
        self.expect(closing)
        return inner

    def _argument(self, whole_number: bool = False) -> Node:
        """An argument of a LaTeX command: a group or one character, as in `\\frac12`."""
        token = self._peek()
        if token.kind == "number":
            self._take()
            if whole_number or not token.text.isdigit() or len(token.text) == 1:
                return number(read_number(token.text))
            self._stack.append(Token("number", token.text[1:]))
            return number(int(token.text[0]))
        if token.text not in _GROUPS and token.text != "π" and token.kind != "letters":
            raise UnreadableError
        self._depth += 1
        if self._depth > _DEEPEST:
            raise UnreadableError
        argument = self._operand()
        self._depth -= 1
        return argument

    def _number(self, text: str) -> Node:
        """A number, or a mixed number such as `2\\frac34` or `2 3/4`."""
        value = read_number(text)
        ahead = [self._peek(index).text for index in range(7)] if text.isdigit() and self._stack else [""]
        if ahead[0] == r"\frac":
            length = 7 if ahead[1::3] == ["{", "{"] and ahead[3::3] == ["}", "}"] else 2
            parts = ahead[2::3] if length == 7 else list(ahead[1])
        else:
            length, parts = 3, ahead[:3:2] if ahead[1:2] == ["/"] else []
        if len(parts) == 2 and all(map(str.isdecimal, parts)) and read_number(parts[0]) < read_number(parts[1]):
            del self._stack[-length:]
            value += read_number(parts[0]) / read_number(parts[1])
        return number(value)

    def _variable(self, name: str) -> Node:
        while self._peek().text in ("_", "'"):
            name += "'" if self._take().text == "'" else f"_{self._name()}"
        if [self._peek(index).text for index in range(6)] == list("^{-1}(") and name in "fgh":
            del self._stack[-5:]  # An inverse function.
            return Node("call", (f"{name}^-1", *self._arguments()))
        if name in ("e", "i"):
            return Node("constant", (name,))
        # `f(x + 1)` and `g(x)` are calls, and `a(b + c)` is a product.
        if self._peek().text == "(" and (name == "f" or "'" in name or self._peek(2).text in (")", ",")):
            return Node("call", (name, *self._arguments()))
        return Node("variable", (name,))

    def _name(self, whole_run: bool = False) -> str:
        """A subscript, or what an accent stands on."""
        if not self._accept("{"):
            name = self._take().text
            while whole_run and self._peek().kind == "letters":
                name += self._take().text
            if not name:
                raise UnreadableError
            return name
        name, depth = "", 1
        while self._stack:
            text = self._take().text
            depth += (text == "{") - (text == "}")
            if depth == 0:
                return name
            name += text
        raise UnreadableError

    def _ranged(self, name: str) -> Node:
        """A series, a product or an integral. It is not worked out, so it equals only one with the same limits."""
        while self._peek().text in ("_", "^"):
            name += self._take().text + self._name()
        return Node("call", (name, self._product()))

    def _arguments(self) -> list[Node]:
        self.expect("(")
        arguments = [self.sum()]
        while self._accept(","):
            arguments.append(self.sum())
        self.expect(")")
        return arguments

    def _function(self, name: str) -> Node:
        base = self._argument(whole_number=True) if name == "log" and self._accept("_") else number(10)
        exponent = self._argument() if self._accept("^") else None
        if name in _TRIGONOMETRIC and exponent == Node("negative", (number(1),)):
            name, exponent = f"arc{name}", None
        self._open_angles += name in _TRIGONOMETRIC
        if self._peek().text == "(":
            arguments = self._arguments()
        else:  # `\sin 2x \cos x`
            is_group = self._peek().text == "{"
            factors = [self._signed()]
            while not is_group and (self._peek().kind == "letters" or self._peek().text == "π"):
                factors.append(self._power())
            arguments = [Node("product", tuple(factors))]
        self._open_angles -= name in _TRIGONOMETRIC
        if len(arguments) > 1 and name not in ("max", "min"):
            raise UnreadableError
        result = Node("log", (*arguments, base)) if name in ("log", "lg") else Node(name, tuple(arguments))
        return Node("power", (result, exponent)) if exponent else result
