"""Checks coefficients against R's glmnet and survival, then races tuned fits against glmnet, glum and nilearn."""

from tuned_race import create_parser, run_races
from tuning.agreement import print_agreement
from tuning.glm_workloads import WORKLOADS


def main():
    parser = create_parser(__doc__, WORKLOADS, ["R", "glum", "nilearn"], timeout=600)
    parser.add_argument("--skip", choices=["agreement", "races"], help="the part to leave out")
    arguments = parser.parse_args()
    if arguments.skip != "agreement":
        print_agreement(arguments.data, arguments.rscript)
    if arguments.skip != "races":
        run_races(WORKLOADS, arguments)


if __name__ == "__main__":
    main()
