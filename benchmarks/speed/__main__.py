import fire

from benchmarks.speed.running import main

if __name__ == "__main__":
    fire.Fire(main)
