from cardcp.cli.main import train

if __name__ == "__main__":
    train()
