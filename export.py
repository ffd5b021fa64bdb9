from cardcp.cli.main import export

if __name__ == "__main__":
    export()
