from cardcp.cli.main import predict

if __name__ == "__main__":
    predict()
