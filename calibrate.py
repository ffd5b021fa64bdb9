from cardcp.cli.main import calibrate

if __name__ == "__main__":
    calibrate()
