"""Every code that the source can give a finding or a cause, read from its syntax trees.

A code is whatever is passed for a parameter or a field named `code`. An expression there that
cannot be traced to its strings is reported, so a code cannot go unseen.
"""

import ast
from collections import defaultdict


class Codes:
    def __init__(self, files):
        self.found = defaultdict(set)  # code -> the files that give it
        self.untraced = {}  # (file name, expression) -> where it is
        self._values = defaultdict(lambda: defaultdict(list))  # name -> file -> expressions
        self._positions = defaultdict(lambda: defaultdict(list))  # callable -> file -> arguments
        nodes = [(file, n) for file in files for n in ast.walk(ast.parse(file.read_bytes()))]
        for file, node in nodes:
            self._learn(node, file)
        for file, node in nodes:
            for choices in self._passed(node, file):
                traced = [codes for one in choices if (codes := self._trace(one, file)) is not None]
                for code in set().union(*traced):
                    self.found[code].add(file)
                if not traced:
                    self.untraced[file.name, ast.unparse(choices[-1])] = f"{file}:{node.lineno}"

    def _learn(self, node, file):
        match node:
            case ast.Assign(targets=[target, *_]) | ast.AnnAssign(target=target) if node.value:
                self._bind(target, node.value, file)
            case ast.NamedExpr():
                self._bind(node.target, node.value, file)
            case ast.For(iter=ast.Tuple(elts=rows)) | ast.comprehension(iter=ast.Tuple(elts=rows)):
                for row in rows:
                    self._bind(node.target, row, file)
            case ast.For() | ast.comprehension():
                self._bind(node.target, ast.Starred(node.iter), file)
            case ast.FunctionDef():
                names = [a.arg for a in node.args.args if a.arg not in ("self", "cls")]
                self._takes(node.name, names, file)
                returns = (inner for inner in ast.walk(node) if isinstance(inner, ast.Return))
                self._values[f"{node.name}()"][file] += [inner.value for inner in returns]
            case ast.ClassDef():
                fields = (field for field in node.body if isinstance(field, ast.AnnAssign))
                self._takes(node.name, [ast.unparse(field.target) for field in fields], file)

    def _takes(self, name, parameters, file):
        if "code" in parameters:
            self._positions[name][file].append(parameters.index("code"))
        elif name.startswith("_"):
            self._positions[name].setdefault(file, [])  # it hides its namesakes in other files

    def _bind(self, target, value, file):
        if isinstance(target, ast.Name):
            self._values[target.id][file].append(value)
        for at, part in enumerate(getattr(target, "elts", ())):
            unpacked = isinstance(value, ast.Tuple) and at < len(value.elts)
            self._bind(part, value.elts[at] if unpacked else ast.Starred(value), file)

    def _passed(self, node, file):
        """For each code that the node passes on, the expressions of which one is that code."""
        match node:
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
                named = [[word.value] for word in node.keywords if word.arg == "code"]
                known = self._positions[name]
                positions = known[file] if name[0] == "_" and file in known else _all(known)
                placed = [node.args[at] for at in sorted(set(positions)) if at < len(node.args)]
                yield from named or ([placed] if placed else [])
            case ast.FunctionDef(args=args):
                names = args.args[len(args.args) - len(args.defaults) :] + args.kwonlyargs
                defaults = zip(names, args.defaults + args.kw_defaults, strict=True)
                yield from ([value] for name, value in defaults if name.arg == "code" and value)
            case ast.AnnAssign(target=ast.Name(id="code"), value=ast.Constant()):
                yield [node.value]

    def _trace(self, node, file):
        """The strings that an expression can be; None if that cannot be told."""
        match node:
            case ast.Constant(value=str(text)) if text:
                return {text} if text.isidentifier() else None
            case ast.Constant() | ast.Attribute(attr="code"):
                return set()  # none, or seen where the record was made
            case ast.Name(id="code") if file not in self._values["code"]:
                return set()  # a parameter, seen where it is passed
            case ast.Name(id=name) | ast.Attribute(attr=name) if name.isupper() or name == "code":
                parts = self._values[name].get(file) or _all(self._values[name])
            case ast.IfExp():
                parts = [node.body, node.orelse]
            case ast.BoolOp(values=parts) | ast.Dict(values=parts):
                pass
            case ast.Subscript(value=table):
                parts = [table]
            case ast.Call(func=ast.Attribute(value=table, attr="get")):
                parts = [table, *node.args[1:]]
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
                parts = _all(self._values[f"{name}()"])
            case _:
                return None
        traced = [self._trace(part, file) for part in parts]
        return set().union(*traced) if traced and None not in traced else None


def _all(by_file):
    return [item for items in by_file.values() for item in items]
