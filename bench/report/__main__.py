import argparse

from bench import report

if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m bench.report", description=report.__doc__).parse_args()
    for path, text in report.files(report.load()).items():
        path.write_text(text, "utf-8")
