from habana_frameworks.card import execution, recipes


class _Compilations:
    def stats(self):
        return [("TotalNumber", recipes.compilations), ("TotalTime", 0), ("AvgTime", 0)]


class _CpuFallbacks:
    def stats(self):
        return [("TotalNumber", execution.cpu_fallbacks.total()), ("FallbackOps", dict(execution.cpu_fallbacks))]


def metric_global(name):
    return {"graph_compilation": _Compilations(), "cpu_fallback": _CpuFallbacks()}[name]
