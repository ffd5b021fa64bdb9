from cardcp.cli.main import evaluate

if __name__ == "__main__":
    evaluate()
