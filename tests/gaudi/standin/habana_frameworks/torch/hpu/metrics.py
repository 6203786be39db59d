class _Compilations:
    total = 0

    def stats(self):
        return [("TotalNumber", self.total), ("TotalTime", 0), ("AvgTime", 0)]


compilations = _Compilations()


def metric_global(name):
    return {"graph_compilation": compilations}[name]
